"""A semi-supervised VAE, model M2 of Kingma et al. (2014): handwritten digits, a tenth of them labelled.

python examples/semi_supervised.py
"""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.distributions import Bernoulli, Categorical, Independent, Normal
from torch.nn.functional import cross_entropy, one_hot

import bbvi

PIXELS, CLASSES, STYLE, HIDDEN = 64, 10, 4, 64
UNKNOWN = -1


def perceptron(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, outputs))


class Digits(nn.Module):
    def __init__(self):
        super().__init__()
        self.decoder = perceptron(CLASSES + STYLE, PIXELS)

    def forward(self, latent, batch):
        guess = latent.local("guess", Categorical(logits=torch.zeros(CLASSES)))
        style = latent.local("style", Independent(Normal(torch.zeros(STYLE), 1.0), 1))
        return Bernoulli(logits=self.decoder(torch.cat([digit(guess, batch), style], 1)))


class Recognition(nn.Module):
    """q(digit | x) q(style | x, digit). A Categorical has no rsample, so it takes the score function."""

    def __init__(self):
        super().__init__()
        self.classifier, self.styler = perceptron(PIXELS, CLASSES), perceptron(PIXELS + CLASSES, 2 * STYLE)

    def forward(self, latent, batch):
        unlabelled = (batch["label"] == UNKNOWN)[:, None]  # a labelled row's guess keeps to its prior
        guess = latent.local("guess", Categorical(logits=self.classifier(batch["x"]) * unlabelled))
        loc, log_sd = self.styler(torch.cat([batch["x"], digit(guess, batch)], 1)).chunk(2, 1)
        latent.local("style", Normal(loc, log_sd.exp()))

    def objective(self, terms):
        """The ELBO, and what the labelled rows teach the classifier."""
        logits, labels = self.classifier(terms.batch["x"]), terms.batch["label"].long()
        errors = cross_entropy(logits, labels, ignore_index=UNKNOWN, reduction="none")
        return terms.log_ratios.mean() - 50 * errors.mean()


def digit(guess, batch):
    known = batch["label"].long()
    return one_hot(torch.where(known == UNKNOWN, guess, known), CLASSES)


def accuracy(steps):
    """On the rows that have no label."""
    pixels, truth = load_digits(return_X_y=True)
    x, hidden = 1.0 * (pixels > 7), np.arange(len(truth)) % 10 > 0
    data = {"x": x, "label": np.where(hidden, UNKNOWN, truth)}
    torch.manual_seed(0)
    q = Recognition()
    bbvi.fit(Digits(), data, observed="x", guide=q, objective=q.objective, max_steps=steps)
    return (q.classifier(torch.tensor(x)).argmax(1).numpy() == truth)[hidden].mean()


if __name__ == "__main__":
    print(f"{accuracy(1500):.1%} of the unlabelled digits are classified correctly.")
