"""What the settings leave open under an encoder or the user's guide, where q starts, and what cannot work."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

from bbvi import memory
from bbvi.core.joint import Joint
from bbvi.core.latent import Values
from bbvi.core.layout import Layout
from bbvi.core.model import Model
from bbvi.core.sites import Site, Trace
from bbvi.core.supports import elementary
from bbvi.data.dataset import Batch
from bbvi.errors import InputError
from bbvi.families.draw import Draw
from bbvi.families.encoder import Autoencoder, Encoder, Inputs
from bbvi.families.family import Family
from bbvi.families.gaussian import Gaussian, Structure
from bbvi.families.guide import Guide
from bbvi.networks.layers import is_deep
from bbvi.networks.products import has_bfloat16, reducible
from bbvi.objectives.evaluator import Evaluator
from bbvi.settings import Settings
from bbvi.torch_state import generator, seeded

HELD_OUT_SHARE, FEWEST_HELD_OUT, MOST_HELD_OUT = 0.1, 5, 1000
BATCH_SIZE, MANY_ROWS = 128, 2**15
MOST_DENSE = 300  # dimensions of the globals; beyond that, their q is diagonal
LOCAL_WIDTH, GLOBAL_WIDTH = 0.2, 0.02  # of q's first sd, as a share of the prior's
FULL_RANK_SIZE = 32  # continuous elements a row, up to which a full-rank head costs little
HEADS = {
    "mean_field": "diagonal",
    "full_rank": "full_rank",
    "flow": "flow",
}  # what a family means for an encoder


def build(guide: Guide, joint: Joint, sites: list[Site], settings: Settings) -> None:
    """Give the guide an encoder of these locals."""
    probe, model = joint.probe, joint.model
    names = [name for name in probe if name not in probe.constants]
    if not sites:
        raise InputError("family=encoder is for models with local latents, and this one declares none.")
    if not all(torch.is_tensor(probe[name]) for name in names):
        raise InputError(
            "family=encoder cannot read this model's sparse rows; use family=auto, or model=vae."
        )
    if not joint.rows_independent:
        raise InputError("family=encoder needs rows that do not depend on each other; use family=auto.")
    if joint.trace.moving_support and joint.trace.watch.may_jump:
        raise InputError(
            "The latents decide which observations are possible, and an encoder's q cannot keep to that. Use "
            "family=auto, or a guide of your own with the right support."
        )
    head = HEADS.get(settings.family, "diagonal") if settings.head == "auto" else settings.head
    if settings.family in ("structured", "low_rank") or HEADS.get(settings.family, head) != head:
        raise InputError(
            f"An encoder takes family=encoder, mean_field, full_rank or flow, not family={settings.family}."
        )
    if head != "diagonal" and all(site.categories for site in sites):
        raise InputError(f"An encoder's {head} family is for continuous locals, and this model has none.")
    if 1 < sum(site.size for site in sites if not site.categories) <= FULL_RANK_SIZE and adapts(
        joint, settings
    ):
        head = "full_rank"
    if settings.encoder_columns and not hasattr(model, "encoder_columns"):
        raise InputError(
            f"encoder_columns is for a model of your own; give {model.name} its columns instead."
        )
    shown = [] if isinstance(model, Autoencoder) else getattr(model, "encoder_columns", names)
    columns = {name: len(probe.levels.get(name, ())) for name in names if name in shown}
    inputs = Inputs(model, columns, plain=settings.encoder is not None)
    with seeded(settings.seed):
        guide.take_encoder(lambda own: Encoder(sites, inputs, inputs(probe).shape[1], head, own))


def adapts(joint: Joint, settings: Settings) -> bool:
    """Whether bbvi picks the head. A changed objective counts on the form of q."""
    if (
        settings.head != "auto"
        or settings.family in HEADS
        or callable(settings.objective)
        or settings.reweighted
    ):
        return False
    return needs_close_q(joint)


def needs_close_q(joint: Joint) -> bool:
    """A network behind a fixed prior of independent elements bends its code to suit a diagonal q.

    Any other model can only bend parameters that have a meaning.
    """
    priors = [
        joint.trace.priors[name] for name, site in joint.sites.items() if site.local and not site.categories
    ]
    structured = any(
        elementary(prior).event_shape
        or any(torch.is_tensor(v) and v.requires_grad for v in vars(elementary(prior)).values())
        for prior in priors
    )
    return structured or not (isinstance(joint.model, Autoencoder) or is_deep(joint.model))


def scored(
    joint: Joint, settings: Settings, own: dict[str, Draw], summed: frozenset[str], *, has_encoder: bool
) -> frozenset[str]:
    """Under `auto`: exact sums where they are small, else reparameterization where it works, else scores."""
    smooth = joint.trace.differentiable and settings.estimator != "score"
    smooth = smooth and not (settings.estimator == "auto" and may_jump(joint))
    found = []
    for name, site in joint.sites.items():
        has_path = not (own[name].scored if name in own else site.categories)
        if has_encoder and not site.local:  # all a row's draws share the globals, so these have no baseline
            if not (has_path and joint.trace.differentiable):
                raise InputError(
                    f"family=encoder needs the gradient of global latent {name!r}; use family=auto."
                )
        elif name not in summed and not (has_path and smooth):
            found.append(name)
    if found and settings.estimator == "reparam":
        raise InputError(f"estimator=reparam cannot differentiate latent {found[0]!r}; use estimator=auto.")
    return frozenset(found)


def may_jump(joint: Joint) -> bool:
    """Whether the model compares or rounds its latents. In a decoder, that is taken as meant."""
    return joint.trace.watch.may_jump and not isinstance(joint.model, Autoencoder)


def held_out_share(model: Model, rows: int) -> float:
    """By default rows are held out only from a model that can overfit: one with networks of its own."""
    held = min(int(HELD_OUT_SHARE * rows), MOST_HELD_OUT)
    rigid = model.linear if isinstance(model, Autoencoder) else weight_count(model) < held
    return 0.0 if rigid or held < FEWEST_HELD_OUT else (held + 0.5) / rows


def batch_size(joint: Joint, rows: int) -> int:
    """Small networks cost less than a step's overhead, so a model with none of its own takes more rows."""
    times = 4 if not weight_count(joint.model) else 2 if rows >= MANY_ROWS else 1
    return rows if joint.trace.has_factor else min(times * BATCH_SIZE, rows)


def reduced_precision(settings: Settings, device: torch.device, networks: list[nn.Module]) -> bool:
    """On a GPU these networks wait on their kernels' launches, so `auto` leaves them in float32."""
    pays = any(reducible(layer) for each in networks for layer in each.modules())
    if settings.precision == "bfloat16" and not has_bfloat16(device):
        raise InputError("This processor has no bfloat16 arithmetic; use precision=auto.")
    if settings.precision == "bfloat16" and not pays:
        raise InputError("precision=bfloat16 has no effect: this fit has no large linear layer in float32.")
    by_choice = settings.precision == "auto" and device.type == "cpu" and has_bfloat16(device)
    return pays and (by_choice or settings.precision == "bfloat16")


def refuse_if_too_large(joint: Joint, rows: int, draws: int) -> None:
    needed = 16 * rows * draws * joint.trace.watch.elements / joint.probe.size
    device = joint.data.device
    free = torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else None
    memory.require(needed, f"A step of {rows:,} rows and {draws:,} draws", "Lower draws or batch_size.", free)


def weight_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def start(
    evaluator: Evaluator, batch: Batch, seed: int, pilot: Values | None = None, refinement: str = "adjusted"
) -> None:
    """Start q from the priors, or from a ``pilot`` fit's unconstrained draws on the same rows."""
    guide, layout, pilot = evaluator.guide, evaluator.layout, pilot or {}
    trace = evaluator.joint.traced(batch, {}) if pilot else _best_start(evaluator.joint, batch, seed)
    structure = _structure(layout, dense=evaluator.autoencoder is None)
    names = [site.name for site in layout.globals]
    if names and not structure.blocks and all(name in pilot for name in names):
        points = torch.cat(
            [pilot[name].flatten(1) if pilot[name].dim() > 1 else pilot[name][:, None] for name in names], 1
        )
        covariance = torch.atleast_2d(points.T.cov())
        root = torch.linalg.cholesky(covariance + (1e-4 * covariance.diagonal() + 1e-30).diag())
        frame, width = (
            Gaussian(points.mean(0), root, root[:0], []),
            math.sqrt(batch.size / evaluator.total_rows),
        )
    else:
        spread = layout.pack(trace.spread, 1.0).clamp(max=1.0)
        frame, width = Gaussian.diagonal(layout.pack(trace.start), spread, structure), GLOBAL_WIDTH
    logits = {site.name: trace.logits[site.name] for site in evaluator.free if site.categories}
    guide.family = Family(frame, logits)
    if layout.size and refinement == "adjusted":  # the mean moves in the frame's units, and q starts narrower
        nn.init.constant_(guide.refine(refinement).log_scale, math.log(width))  # type: ignore[arg-type]
    if guide.encoder is not None:
        _calibrate(guide.encoder, batch, trace, pilot)


def _structure(layout: Layout, dense: bool) -> Structure:
    blocks = layout.blocks() if layout.locals else []
    head = layout.size - sum(count * width for count, width in blocks)
    return (
        Structure(head, blocks)
        if (dense and head <= MOST_DENSE) or not head
        else Structure(0, [(head, 1), *blocks])
    )


def _calibrate(encoder: Encoder, batch: Batch, trace: Trace, pilot: Values) -> None:
    factors, units = {}, {}
    for name, head in encoder.each.items():
        if head.site.categories:
            factors[name] = trace.logits[name].mean(0).clamp(min=-30.0)
            continue
        if name in pilot:
            loc, unit, scale = pilot[name].mean((0, 1)), pilot[name].std((0, 1)), pilot[name].std(0).mean(0)
        else:
            loc = trace.start[name].mean(0)
            unit = trace.spread.get(name, torch.ones(1)).mean(0).expand_as(loc)
            scale = LOCAL_WIDTH * unit
        factors[name], units[name] = torch.stack([loc, scale.log()], -1), unit
    encoder.calibrate(batch, factors, units)


def _best_start(joint: Joint, batch: Batch, seed: int) -> Trace:
    traces = (
        []
        if joint.direct
        else [joint.traced(batch, given) for given in joint.model.starts(batch, generator(seed, 0))]
    )
    summed = {site.name for site in joint.summable()} if traces else set()

    def log_joint(trace: Trace) -> Tensor:
        terms = joint({name: value[None] for name, value in trace.start.items() if name not in summed}, batch)
        return sum(term.sum() for term in terms[:4]).nan_to_num(-math.inf)  # type: ignore[union-attr]

    return max(traces, key=lambda trace: log_joint(trace).item()) if traces else joint.traced(batch, {})
