name: svi
