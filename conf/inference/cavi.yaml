name: cavi
