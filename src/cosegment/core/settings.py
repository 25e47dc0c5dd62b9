"""Settings of the method, grouped by the stage that reads them, and their presets.

Equation numbers refer to Wang, Huang and Guibas, "Image Co-Segmentation via Consistent Functional Maps".
"""

import difflib
import math
from collections.abc import Mapping
from dataclasses import Field, fields, is_dataclass, replace
from typing import Any, Literal, get_args

from cosegment.core.errors import format_option
from cosegment.core.schema import get_stored_fields, stored_as, stored_type

BOOLEAN_STRINGS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def declare_number(
    name: str, default: Any, minimum: float, maximum: float = math.inf, added_in: str | None = None
) -> Any:
    """Declare a numeric setting with its public `name` and its inclusive range."""
    return stored_as(name, default=default, added_in=added_in, metadata={"range": (minimum, maximum)})


@stored_type("EncoderSettings")
class EncoderSettings:
    """Settings of the backbone network.

    Attributes
    ----------
    backbone : {"dinov2-small", "dinov2-base", "none"}
        Network that extracts features, or "none" for color and SIFT features.
    patches : int
        Approximate number of 14-pixel patches per image.
    quantised : bool
        Whether the linear layers use 8-bit integers on a CPU.
    """

    backbone: Literal["dinov2-small", "dinov2-base", "none"] = stored_as("backbone", default="dinov2-small")
    patches: int = declare_number("patches", 700, 16, 4096)
    quantised: bool = stored_as("quantised", default=True)


@stored_type("RegionSettings")
class RegionSettings:
    """Settings of the superpixels and their Laplacian basis.

    Attributes
    ----------
    region_side : int
        Long side at which superpixels are computed, in pixels.
    superpixels : int
        Approximate number of regions per image, K in the paper.
    compactness : float
        SLIC's weight of spatial distance against color distance.
    basis_size : int
        Laplacian eigenvectors per image, M in the paper.
    """

    region_side: int = declare_number("region_side", 320, 32, 2048)
    superpixels: int = declare_number("superpixels", 400, 16, 2000)
    compactness: float = declare_number("compactness", 15.0, 0.1, 1000)
    basis_size: int = declare_number("basis_size", 40, 4, 128)


@stored_type("SharingSettings")
class CodebookSettings:
    """Settings of the codebook that the images of a set have in common.

    Attributes
    ----------
    words : int
        Number of visual words.
    probes : int
        Number of principal feature directions that the functional maps preserve.
    """

    words: int = declare_number("words", 128, 1, 2000)
    probes: int = declare_number("probes", 192, 1)


@stored_type("ClassicSettings")
class ClassicSettings:
    """Settings of the features that need no backbone.

    Attributes
    ----------
    laplacian : {"area", "normalised"}
        Mass of a region: its area, or its degree for "normalised".
    colour_borders : bool
        Whether a region boundary's weight depends on color as well as length.
    rgb_probes : float
        Scale of the mean color, relative to the color histogram.
    word_probes : float
        Scale of the SIFT histogram.
    prior_probe : float
        Scale of the object prior as an additional probe function.
    """

    laplacian: Literal["area", "normalised"] = stored_as("laplacian", default="area")
    colour_borders: bool = stored_as("colour_borders", default=True)
    rgb_probes: float = declare_number("rgb_probes", 1.0, 0)
    word_probes: float = declare_number("word_probes", 3.0, 0)
    prior_probe: float = declare_number("prior_probe", 1.0, 0)


@stored_type("MapSettings")
class MapSettings:
    """Settings of one functional map (Eq. 8).

    Attributes
    ----------
    map_solver : {"admm", "cvxpy"}
        Solver. "cvxpy" is much slower and needs the extra of that name.
    map_steps : int
        ADMM iterations per round.
    commutativity : float
        Weight μ of the Laplacian commutativity term.
    ridge : float
        Weight of the map's squared Frobenius norm.
    """

    map_solver: Literal["admm", "cvxpy"] = stored_as("map_solver", default="admm")
    map_steps: int = declare_number("map_steps", 5, 0)
    commutativity: float = declare_number("commutativity", 0.3, 0)
    ridge: float = declare_number("ridge", 0.05, 0)


@stored_type("NetworkSettings")
class NetworkSettings:
    """Settings of the network of functional maps.

    Attributes
    ----------
    rescaled : bool
        Whether edge weights, eigenvalues and the latent basis are normalized.
    neighbours : int
        Nearest neighbors per image. With 0, each image is segmented independently.
    map_rounds : int
        Number of map solves, which alternate with the latent basis.
    consistency : float
        Weight λ of the cycle consistency term of Eq. 8.
    latent_size : int
        Number of latent basis functions, m in the paper.
    """

    rescaled: bool = stored_as("rescaled", default=True)
    neighbours: int = declare_number("neighbours", 10, 0)
    map_rounds: int = declare_number("map_rounds", 2, 1, 100)
    consistency: float = declare_number("consistency", 1.0, 0)
    latent_size: int = declare_number("latent_size", 6, 1, 128)


@stored_type("JointSettings")
class JointSettings:
    """Settings of the joint segmentation (Eq. 13).

    Attributes
    ----------
    anchored : bool
        Whether the solution is anchored to the prior or the annotations. The paper has no anchor.
    outline_level : float
        Center of the range of thresholds that rounding evaluates.
    prior_share : float
        Weight of an image's own prior in each transport.
    transports : int
        Number of times that the anchor is transported through the maps and rounded.
    guided_transports : int
        The same with annotations.
    agreement : float
        Weight γ of the agreement between images. With 0, the eigenproblem is skipped.
    smoothness : float
        Weight of each image's own Laplacian.
    sharpening : float
        Largest weight of the linear refiner.
    """

    anchored: bool = stored_as("anchored", default=True)
    outline_level: float = declare_number("outline_level", 0.55, 0, 1)
    prior_share: float = declare_number("prior_share", 0.0, 0, 1)
    transports: int = declare_number("transports", 5, 1)
    guided_transports: int = declare_number("guided_transports", 2, 1)
    agreement: float = declare_number("agreement", 0.3, 0)
    smoothness: float = declare_number("smoothness", 0.1, 0)
    sharpening: float = declare_number("sharpening", 1.0, 0, 1)


@stored_type("WalkSettings")
class RandomWalkerSettings:
    """Settings of the pixel-level random walker.

    Attributes
    ----------
    pixel_stage : {"prior", "strokes", "none"}
        Whether it starts from the region scores, starts from the seeds alone, or is skipped.
    contrast : float
        Rate at which an edge's weight decreases with the color difference.
    prior_weight : float
        Weight of the prior, relative to the edges.
    tolerance : float
        Estimated RMS error of the potentials at which the solver stops.
    """

    pixel_stage: Literal["prior", "strokes", "none"] = stored_as("pixel_stage", default="prior")
    contrast: float = declare_number("contrast", 5.0, 0)
    prior_weight: float = declare_number("prior_weight", 0.03, 1e-6)
    tolerance: float = declare_number("tolerance", 1e-2, 1e-6, 1)


@stored_type("CouplingSettings")
class CouplingSettings:
    """Settings of the histogram penalty that couples the images' random walker problems.

    Attributes
    ----------
    histogram : {"l2", "scale-free", "none"}
        Type of penalty.
    histogram_weight : float
        Weight of the penalty.
    histogram_rounds : int
        Number of times that the histograms are updated.
    """

    histogram: Literal["l2", "scale-free", "none"] = stored_as("histogram", default="none")
    histogram_weight: float = declare_number("histogram_weight", 0.3, 0)
    histogram_rounds: int = declare_number("histogram_rounds", 1, 1, 100)


@stored_type("ClipSettings")
class VideoSettings:
    """Settings that apply only to video.

    Attributes
    ----------
    flow : bool
        Whether optical flow is used.
    flow_side : int
        Long side at which optical flow is computed, in pixels.
    chain_weight : float
        Weight of the histogram penalty between consecutive frames, or 0 for none.
    """

    flow: bool = stored_as("flow", default=True)
    flow_side: int = declare_number("flow_side", 512, 64, 4096)
    chain_weight: float = declare_number("chain_weight", 0.0, 0)


def migrate_settings(stored_settings: dict[str, Any]) -> dict[str, Any]:
    """Add the settings that earlier releases lack.

    `outliner_size` gets the value they used. `pixel_classifier` gets its default: their models have none.
    """
    return {"outliner_size": 1024, "pixel_classifier": True} | stored_settings


@stored_type("Settings", migrate=migrate_settings)
class Settings:
    """All values on which the masks depend. Setting names are unique across the groups.

    Attributes
    ----------
    working_side : int
        Long side at which images are segmented, in pixels.
    least_zoom : float
        Smallest magnification for which a crop of the object is encoded again. 0 disables it.
    all_present : bool
        Whether every image is assumed to contain the object.
    references : int
        Largest number of images to which a model is fitted. Further images are streamed.
    outliner : {"none", "sam2"}
        Network that refines each instance's boundary.
    outliner_size : {512, 1024}
        Edge length of that network's square input, in pixels.
    pixel_classifier : bool
        Whether to fit a pixel classifier, and use it where it improves on the functional maps.
    encoder, regions, codebook, classic, maps, network, joint, random_walker, coupling, video
        Groups of settings. A stage receives only the groups that it reads.
    """

    working_side: int = declare_number("working_side", 512, 32, 4096)
    least_zoom: float = declare_number("least_zoom", 2.0, 0)
    all_present: bool = stored_as("all_present", default=False)
    references: int = declare_number("references", 1000, 1, added_in="0.2.0")
    outliner: Literal["none", "sam2"] = stored_as("outliner", default="none", added_in="0.2.0")
    outliner_size: Literal[512, 1024] = stored_as("outliner_size", default=512, added_in="0.2.0")
    pixel_classifier: bool = stored_as("pixel_classifier", default=True, added_in="0.2.0")
    encoder: EncoderSettings = stored_as("encoder", default=EncoderSettings())
    regions: RegionSettings = stored_as("regions", default=RegionSettings())
    codebook: CodebookSettings = stored_as("sharing", default=CodebookSettings())
    classic: ClassicSettings = stored_as("classic", default=ClassicSettings())
    maps: MapSettings = stored_as("maps", default=MapSettings())
    network: NetworkSettings = stored_as("network", default=NetworkSettings())
    joint: JointSettings = stored_as("joint", default=JointSettings())
    random_walker: RandomWalkerSettings = stored_as("walk", default=RandomWalkerSettings())
    coupling: CouplingSettings = stored_as("coupling", default=CouplingSettings())
    video: VideoSettings = stored_as("clip", default=VideoSettings())


# These select the paper's probe functions, which need no backbone, and its basis size.
NO_BACKBONE_OVERRIDES: dict[str, object] = {
    "backbone": "none",
    "least_zoom": 0,
    "words": 300,
    "basis_size": 30,
}

PRESETS: dict[str, dict[str, object]] = {
    "balanced": {},
    "fast": {
        "patches": 300,
        "least_zoom": 0,
        "superpixels": 250,
        "basis_size": 30,
        "map_rounds": 1,
        "flow_side": 256,
    },
    "best": {"patches": 1300, "least_zoom": 1.3, "probes": 384, "outliner_size": 1024},
    "classic": {
        **NO_BACKBONE_OVERRIDES,
        "commutativity": 0.3,
        "ridge": 0.3,
        "consistency": 1,
        "map_steps": 30,
        "transports": 3,
        "prior_share": 0.25,
        "outline_level": 0.35,
    },
    "paper-maps": {
        **NO_BACKBONE_OVERRIDES,
        "superpixels": 200,
        "laplacian": "normalised",
        "rgb_probes": 4,
        "word_probes": 1,
        "prior_probe": 0,
        "neighbours": 30,
        "rescaled": False,
        "commutativity": 40,
        "ridge": 0,
        "map_steps": 20,
        "consistency": 10,
        "latent_size": 20,
        "map_rounds": 5,
        "anchored": False,
        "agreement": 10,
        "all_present": True,
        "pixel_stage": "none",
    },
    "paper-walker": {
        "backbone": "none",
        "pixel_stage": "strokes",
        "contrast": 2,
        "tolerance": 1e-3,
        "histogram": "l2",
        "histogram_weight": 0.01,
    },
}


def build_settings(preset: str, overrides: Mapping[str, object]) -> Settings:
    """Build settings from a preset and overrides.

    Parameters
    ----------
    preset : str
        Key of `PRESETS`.
    overrides : mapping of str to object
        Values by setting name. A value can be a string, and a name can have hyphens for underscores.

    Returns
    -------
    Settings

    Raises
    ------
    ValueError
        If the preset or a setting name is unknown, or if a value is invalid.
    """
    if preset not in PRESETS:
        raise ValueError(f"{format_option('preset')} must be one of {', '.join(PRESETS)}; got {preset!r}.")
    valid_names = flatten_settings(Settings())
    values = dict(PRESETS[preset])
    for name, value in overrides.items():
        normalized_name = name.replace("-", "_")
        if normalized_name not in valid_names:
            matches = difflib.get_close_matches(name, valid_names, n=1)
            hint = (
                f"Did you mean {matches[0]}?" if matches else f"Valid settings are {', '.join(valid_names)}."
            )
            raise ValueError(f"Unknown setting {name!r}. {hint}")
        values[normalized_name] = value
    return _apply_overrides(Settings(), values)


def flatten_settings(settings: Any) -> dict[str, object]:
    """Return the values of `settings` and of its nested groups by setting name."""
    values: dict[str, object] = {}
    for name, value in get_stored_fields(settings).items():
        if is_dataclass(value):
            values |= flatten_settings(value)
        else:
            values[name] = value
    return values


def _apply_overrides(group: Any, overrides: Mapping[str, object]) -> Any:
    """Return a copy of a settings `group` and its nested groups with the parsed `overrides`."""
    changes = {}
    for field in fields(group):
        value = getattr(group, field.name)
        name = field.metadata["stored_name"]
        if is_dataclass(value):
            changes[field.name] = _apply_overrides(value, overrides)
        elif name in overrides:
            changes[field.name] = _parse_value(field, name, str(overrides[name]))
    return replace(group, **changes)


def _parse_value(field: Field[Any], name: str, text: str) -> object:
    """Parse `text` as a value of `field`. Raise ValueError, with the setting's `name`, if it is invalid."""
    choices = BOOLEAN_STRINGS if field.type is bool else {str(value): value for value in get_args(field.type)}
    if not choices:
        return _parse_number(field, name, text)
    if text.lower() not in choices:
        raise ValueError(f"Setting {name} must be one of {', '.join(choices)}; got {text!r}.")
    return choices[text.lower()]


def _parse_number(field: Field[Any], name: str, text: str) -> float:
    """Parse `text` as a finite number in the range of `field`, or raise ValueError."""
    minimum, maximum = field.metadata["range"]
    try:
        number = int(text) if field.type is int else float(text)
    except ValueError:
        number = math.nan
    if math.isfinite(number) and minimum <= number <= maximum:
        return number
    type_name = "an integer" if field.type is int else "a number"
    bounds = f"from {minimum:g} to {maximum:g}" if math.isfinite(maximum) else f"of at least {minimum:g}"
    raise ValueError(f"Setting {name} must be {type_name} {bounds}; got {text!r}.")
