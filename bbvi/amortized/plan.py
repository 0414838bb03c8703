"""What the settings leave open under family=encoder, and what it cannot do."""

from __future__ import annotations

import torch

from bbvi import memory
from bbvi.amortized.guide import Autoencoder, Guide
from bbvi.amortized.ratios import RowTerms
from bbvi.core.joint import Joint
from bbvi.data.dataset import Dataset
from bbvi.errors import InputError
from bbvi.networks.products import has_bfloat16
from bbvi.settings import Settings

HELD_OUT_SHARE, FEWEST_HELD_OUT, MOST_HELD_OUT = 0.1, 5, 1000
IWAE_DRAWS, SCORE_DRAWS = 8, 4
BATCH_SIZE, MANY_ROWS = 128, 2**15


def check(joint: Joint, settings: Settings) -> None:
    sites = joint.sites.values()
    if settings.family not in ("auto", "encoder"):
        raise InputError(f"An encoder or an autoencoder takes family=encoder, not family={settings.family}.")
    if settings.inference not in ("auto", "blackbox"):
        raise InputError(
            f"An encoder has no closed-form updates, so it cannot take inference={settings.inference}."
        )
    if not any(site.local for site in sites):
        raise InputError("family=encoder is for models with local latents, and this one declares none.")
    if not all(
        torch.is_tensor(value) for name, value in joint.probe.items() if name not in joint.data.constants
    ):
        raise InputError(
            "family=encoder cannot read this model's sparse rows; use family=auto, or model=vae."
        )
    if not joint.rows_independent:
        raise InputError("family=encoder needs rows that do not depend on each other; use family=auto.")
    for site in sites:
        if not site.local and (site.categories or not joint.trace.differentiable):
            raise InputError(
                f"family=encoder needs the gradient of global latent {site.name!r}; use family=auto."
            )
    if settings.objective == "iwae" and _reweighted(settings):
        raise InputError("kl_weight, kl_warmup and free_bits belong to objective=elbo; iwae has no KL term.")
    settings.check_ending()


def row_terms(joint: Joint, settings: Settings) -> RowTerms:
    """Under `auto`: exact sums where they are small, else reparameterization where it works, else scores."""
    sites = [site for site in joint.sites.values() if site.local]
    summed = [] if settings.estimator == "score" or _reweighted(settings) else joint.summable()
    smooth = joint.trace.differentiable and settings.estimator != "score"
    smooth = smooth and not (settings.estimator == "auto" and may_jump(joint))
    scored = [site.name for site in sites if site not in summed and (site.categories or not smooth)]
    if scored and settings.estimator == "reparam":
        raise InputError(f"estimator=reparam cannot differentiate latent {scored[0]!r}; use estimator=auto.")
    return RowTerms(
        joint.model, joint.sites, [site.name for site in summed], scored, joint.data.constants.keys()
    )


def may_jump(joint: Joint) -> bool:
    """Whether the model compares or rounds its latents. In a decoder, that is taken as meant."""
    return joint.trace.watch.may_jump and not isinstance(joint.model, Autoencoder)


def draws(terms: RowTerms, settings: Settings) -> int:
    if settings.draws == 1 and terms.scored:
        raise InputError(
            "The score function takes its baseline from the other draws, so draws must be at least 2."
        )
    return settings.draws or (
        IWAE_DRAWS if settings.objective == "iwae" else SCORE_DRAWS if terms.scored else 1
    )


def split(guide: Guide, data: Dataset, settings: Settings) -> tuple[Dataset, Dataset | None]:
    """By default rows are held out only from a model that can overfit: one with networks of its own."""
    share, rows = settings.validation, min(int(HELD_OUT_SHARE * len(data)), MOST_HELD_OUT)
    if share is None:
        rigid = guide.autoencoder.linear if guide.autoencoder else _count(guide.model) < rows
        share = 0.0 if rigid or rows < FEWEST_HELD_OUT else (rows + 0.5) / len(data)
    return data.split(share, settings.seed)


def batch_size(joint: Joint, rows: int, settings: Settings) -> int:
    """Small networks cost less than a step's overhead, so a model with none of its own takes more rows."""
    if joint.trace.has_factor and not settings.batch_size:
        return rows
    times = 4 if not _count(joint.model) else 2 if rows >= MANY_ROWS else 1
    return min(settings.batch_size or times * BATCH_SIZE, rows)


def reduced_precision(settings: Settings, device: torch.device, reducible: bool) -> bool:
    """On a GPU these networks wait on their kernels' launches, so `auto` leaves them in float32."""
    if settings.precision == "bfloat16" and not has_bfloat16(device):
        raise InputError("This processor has no bfloat16 arithmetic; use precision=auto.")
    if settings.precision == "bfloat16" and not reducible:
        raise InputError(
            "precision=bfloat16 has no effect: this fit has no large float32 layer of bbvi's own."
        )
    by_choice = settings.precision == "auto" and device.type == "cpu" and has_bfloat16(device)
    return reducible and (by_choice or settings.precision == "bfloat16")


def refuse_if_too_large(joint: Joint, rows: int, draws: int) -> None:
    needed = 16 * rows * draws * joint.trace.watch.elements / joint.probe.size
    device = joint.data.device
    free = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None
    memory.require(needed, f"A step of {rows:,} rows and {draws:,} draws", "Lower draws or batch_size.", free)


def _reweighted(settings: Settings) -> bool:
    return settings.kl_weight != 1 or bool(settings.kl_warmup or settings.free_bits)


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)
