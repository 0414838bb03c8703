name: ordinal
