name: beta
