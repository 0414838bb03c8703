name: blackbox
