name: custom
source: null # file.py:name of a callable (terms) -> scalar, or of a class that the other keys build
