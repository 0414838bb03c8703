"""`bbvi-train`, from a checkout: python train.py model=gmm"""

from bbvi.cli.train import main

if __name__ == "__main__":
    main()
