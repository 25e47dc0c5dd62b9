"""User corrections in an output directory, each bound to the content of the image that it was made for.

`scribbles/` and `accepted/` hold the corrections of the images that currently have those names. A correction
whose image is not in the run is an orphan, and is kept under `shelved/` until the image reappears. Files are
only ever moved, and each binding is written before its files are moved. If the process is killed at any step,
no correction is lost or applied to the wrong image.
"""

import itertools
import json
import logging
import math
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cache, cached_property
from pathlib import Path

import numpy as np
from toolz import keyfilter

from cosegment.core.errors import CosegmentError, format_name_list
from cosegment.core.schema import from_json_fields, get_stored_fields, stored_as, stored_type
from cosegment.storage.filesystem import write_log
from cosegment.storage.filesystem.files import File
from cosegment.storage.images import near_duplicates
from cosegment.storage.images.codecs import decode_image, encode_image
from cosegment.storage.output.directory import OutputDirectory, compute_file_digest

logger = logging.getLogger("cosegment")

SCRIBBLES_DIRECTORY = "scribbles"
ACCEPTED_DIRECTORY = "accepted"
CORRECTION_DIRECTORIES = (SCRIBBLES_DIRECTORY, ACCEPTED_DIRECTORY)  # In the order of `Correction`'s fields.
ORPHAN_DIRECTORY = "shelved"
BINDINGS_FILE = f"{write_log.STATE_DIRECTORY}/ties.json"
REFERENCE_IMAGE_DIRECTORY = f"{write_log.STATE_DIRECTORY}/pictures"

type ImageIdentities = Mapping[str, ImageIdentity]

type MatchCandidates = dict[CorrectionBinding, list[str]]  # The names of the images that match each binding.


def get_relative_correction_path(directory: str, name: str) -> str:
    """Return the path of image `name`'s file in one of `CORRECTION_DIRECTORIES`."""
    return f"{directory}/{name}.png"


@dataclass(frozen=True)
class Correction:
    """The correction files of one image. They stay encoded, so that a full undo history fits in memory.

    Attributes
    ----------
    scribbles_png : bytes or None
        Content of the file in `scribbles/`, if there is one.
    accepted_mask_png : bytes or None
        Content of the file in `accepted/`, if there is one.
    """

    scribbles_png: bytes | None
    accepted_mask_png: bytes | None


@dataclass(frozen=True)
class ImageIdentity:
    """The properties that identify an image of a run, independently of its name.

    Attributes
    ----------
    image_key : str
        Key derived from the image's bytes.
    group : str
        Name of the image's group, or an empty string.
    source_path : str
        Path or URL of the image file, or an empty string.
    load_thumbnail : callable
        Returns the image with at most the given number of pixels on its longer edge, or None if it is
        unavailable.
    get_arrival_time : callable
        Returns an upper bound on the POSIX time at which the image appeared at `source_path`.
    get_encoding : callable
        Returns the result of `near_duplicates.describe_encoding`, or an empty string if it is unavailable.
    """

    image_key: str
    group: str
    source_path: str
    load_thumbnail: Callable[[int], np.ndarray | None]
    get_arrival_time: Callable[[], float] = lambda: math.inf
    get_encoding: Callable[[], str] = str


@stored_type("CorrectionBinding")
class CorrectionBinding:
    """The association between correction files and the image that they were made for.

    Attributes
    ----------
    name : str
        Image name under which the files are stored.
    image_keys : tuple of str
        Keys of all known encodings of the image. The first one names the reference image.
    group, source_path : str
        As in `ImageIdentity`.
    other_groups : tuple of str
        Other groups of the runs that contained the image.
    file_digests : tuple of str
        Digests of the correction files at the last reconciliation.
    orphan_prefix : str
        Directory of orphaned files, such as ``"shelved/1/"``. Empty while the files are active.
    encoding : str
        Encoding of the image when it was last in a run, or an empty string if that is unknown.
    """

    name: str = stored_as("name")
    image_keys: tuple[str, ...] = stored_as("keys")
    group: str = stored_as("group")
    source_path: str = stored_as("origin")
    other_groups: tuple[str, ...] = stored_as("other_groups")
    file_digests: tuple[str, ...] = stored_as("digests", default=())
    orphan_prefix: str = stored_as("shelf", default="")
    encoding: str = stored_as("encoding", default="", added_in="0.2.0")

    @property
    def is_active(self) -> bool:
        """Whether the files are in use, rather than orphaned."""
        return not self.orphan_prefix

    @property
    def reference_image_path(self) -> str:
        """The relative path of the thumbnail that re-encoded copies of the image are compared with."""
        return f"{REFERENCE_IMAGE_DIRECTORY}/{self.image_keys[0]}.png"

    def get_file_path(self, directory: str) -> str:
        """Return the current relative path of the file for one of `CORRECTION_DIRECTORIES`."""
        return self.orphan_prefix + get_relative_correction_path(directory, self.name)

    def is_compatible(self, name: str, identity: ImageIdentity, groups: set[str]) -> bool:
        """Return whether the correction may apply to a matching image, in a run with these `groups`.

        One image can show the objects of several groups, so a correction moves to a different group only
        if its group was renamed.
        """
        if name == self.name or identity.group == self.group or "" in (identity.group, self.group):
            return True
        is_same_file = bool(self.source_path) and identity.source_path == self.source_path
        return not (self.group in groups or identity.group in self.other_groups or is_same_file)


@dataclass(frozen=True)
class ReconciliationPlan:
    """The changes that bring correction files in line with the images of a run.

    A renamed correction moves through the orphan directory, so that two images can swap names.

    Attributes
    ----------
    orphan_prefix : str
        Unused directory that receives the displaced files.
    transitional_bindings : list of CorrectionBinding
        Bindings that cover both the source and the destination of each of `orphan_moves`.
    orphan_moves : list of (str, str)
        Source and destination paths of the displaced files.
    active_bindings : list of CorrectionBinding
        Bindings of the images that have corrections afterward.
    orphan_targets : dict
        For each orphaned binding, the image name to restore its files to, or None to leave them.
    has_moves : bool
        Whether any correction is displaced or restored.
    """

    orphan_prefix: str
    transitional_bindings: list[CorrectionBinding]
    orphan_moves: list[tuple[str, str]]
    active_bindings: list[CorrectionBinding]
    orphan_targets: dict[CorrectionBinding, str | None]
    has_moves: bool


def assign_target_names(candidates: MatchCandidates) -> dict[CorrectionBinding, str]:
    """Choose an image name for each binding that has a candidate.

    The binding's current name is preferred, and then an unused name.
    """
    used_names = {binding.name for binding, names in candidates.items() if binding.name in names}
    target_names = {}
    for binding, names in candidates.items():
        if names:
            *_, target_name = min((name != binding.name, name in used_names, name) for name in names)
            target_names[binding] = target_name
            used_names.add(target_name)
    return target_names


def plan_reconciliation(
    bindings: Sequence[CorrectionBinding],
    identities: ImageIdentities,
    target_names: Mapping[CorrectionBinding, str],
    displaced_files: Mapping[CorrectionBinding, Sequence[str]],
    replaced_names: Iterable[str],
    orphan_prefix: str,
) -> ReconciliationPlan:
    """Compute the file moves and the new bindings for a run, without accessing the file system.

    Parameters
    ----------
    bindings : sequence of CorrectionBinding
        Bindings that have at least one file.
    identities : mapping of str to ImageIdentity
        Images of the run, by name.
    target_names : mapping of CorrectionBinding to str
        Current name of each binding's image, if the run contains it.
    displaced_files : mapping of CorrectionBinding to sequence of str
        For each active binding whose name no longer refers to its image, the `CORRECTION_DIRECTORIES` from
        which its file must be moved.
    replaced_names : iterable of str
        Names of displaced bindings at which a file remains, because it was made for the replacement image.
    orphan_prefix : str
        Unused directory for the displaced files, with a trailing slash.

    Returns
    -------
    ReconciliationPlan
    """
    new_orphans = {binding: replace(binding, orphan_prefix=orphan_prefix) for binding in displaced_files}
    orphan_moves = [
        (binding.get_file_path(directory), new_orphans[binding].get_file_path(directory))
        for binding, directories in displaced_files.items()
        for directory in directories
    ]
    orphan_targets = {
        new_orphans.get(binding, binding): target_names.get(binding)
        for binding in bindings
        if binding in new_orphans or not binding.is_active
    }

    # Files that stay in place take precedence over files that are restored to the same name.
    groups = _get_groups(identities)
    active_bindings = {name: _create_binding(name, identities[name], groups) for name in replaced_names}
    for binding in sorted(target_names, key=lambda binding: binding in new_orphans or not binding.is_active):
        name = target_names[binding]
        if name not in active_bindings:
            active_bindings[name] = _create_binding(name, identities[name], groups, previous=binding)

    return ReconciliationPlan(
        orphan_prefix=orphan_prefix,
        transitional_bindings=[*bindings, *new_orphans.values()],
        orphan_moves=orphan_moves,
        active_bindings=list(active_bindings.values()),
        orphan_targets=orphan_targets,
        has_moves=bool(new_orphans) or any(orphan_targets.values()),
    )


class CorrectionStore:
    """The corrections of a run's images, by name. Hold the output directory's lock while changing them.

    Parameters
    ----------
    output_directory : OutputDirectory
        Directory that contains the corrections.
    identities : mapping of str to ImageIdentity
        Images of the run, by name.

    Attributes
    ----------
    has_moved_files : bool
        Whether `reconcile_files` changed the correction of any name.
    """

    def __init__(self, output_directory: OutputDirectory, identities: ImageIdentities) -> None:
        self.output_directory = output_directory
        self.has_moved_files = False
        self._identities = identities
        self._groups = _get_groups(identities)

    def read(self, name: str) -> Correction:
        """Read the correction files of image `name`."""
        contents = []
        for directory in CORRECTION_DIRECTORIES:
            file = File.from_path(self._get_path(get_relative_correction_path(directory, name)))
            contents.append(file.read_bytes() if file.exists() else None)
        return Correction(*contents)

    def save(self, name: str, correction: Correction) -> None:
        """Replace the correction of image `name`. A file that the user wrote is backed up to `edited/`."""
        bindings = _read_bindings(self.output_directory)
        if not any(binding.name == name and binding.is_active for binding in bindings):
            self._write_bindings([*bindings, self._bind_image(name, self._identities[name], self._groups)])

        old_contents = astuple(self.read(name))
        new_contents = astuple(correction)
        for directory, old_content, new_content in zip(
            CORRECTION_DIRECTORIES, old_contents, new_contents, strict=True
        ):
            if new_content == old_content:
                continue
            relative_path = get_relative_correction_path(directory, name)
            self.output_directory.register_user_file(relative_path)
            if new_content is None:
                self.output_directory.remove_file(relative_path)
            else:
                self.output_directory.write_file(relative_path, new_content)

    def reconcile_files(self, load_previous_identities: Callable[[], ImageIdentities]) -> None:
        """Move each correction to the current name of its image, or orphan it if the image is absent.

        Parameters
        ----------
        load_previous_identities : callable
            Returns the images of the output directory's previous run, by name. Called at most once.
        """
        load_previous_identities = cache(load_previous_identities)
        bindings = self._collect_bindings(load_previous_identities)
        if not (bindings or self._get_path(BINDINGS_FILE).exists()):
            return
        candidates, uncertain_candidates = self._find_candidates(bindings, load_previous_identities)
        target_names = assign_target_names(candidates)
        displaced_files, replaced_names = self._find_displaced_files(bindings, target_names)
        orphan_prefix = self._find_unused_orphan_prefix()
        plan = plan_reconciliation(
            bindings, self._identities, target_names, displaced_files, replaced_names, orphan_prefix
        )
        self._execute_plan(plan)
        for binding, names in uncertain_candidates.items():
            orphan = replace(binding, orphan_prefix=binding.orphan_prefix or orphan_prefix)
            for directory in self._list_directories(orphan):
                logger.warning(
                    "The corrected image %s resembles %s, but their pixels differ. If they are the same "
                    "image, move %s to %s and run again.",
                    binding.name,
                    format_name_list(names),
                    self._get_path(orphan.get_file_path(directory)),
                    self._get_path(get_relative_correction_path(directory, names[0])),
                )

    def _execute_plan(self, plan: ReconciliationPlan) -> None:
        """Perform the moves of `plan`. The bindings are written before each phase, for crash safety."""
        self._write_bindings(plan.transitional_bindings)
        for source, destination in plan.orphan_moves:
            self.output_directory.move_file(source, destination)

        for binding in plan.active_bindings:
            self._ensure_reference_image(binding, self._identities[binding.name])
        self.has_moved_files = plan.has_moves
        self._write_bindings([*plan.active_bindings, *plan.orphan_targets])
        for binding, target_name in plan.orphan_targets.items():
            if target_name:
                self._restore_files(binding, target_name)

        orphans = [binding for binding in plan.orphan_targets if self._list_directories(binding)]
        bindings = [*map(self._update_active_binding, plan.active_bindings), *orphans]
        self._write_bindings(bindings)
        reference_paths = [binding.reference_image_path for binding in bindings]
        self.output_directory.prune_directory(REFERENCE_IMAGE_DIRECTORY, reference_paths)

        orphaned_names = [binding.name for binding in orphans if binding.orphan_prefix == plan.orphan_prefix]
        if orphaned_names:
            logger.warning(
                "The corrections of %s were made for images that are not in this run. "
                "They were moved to %s, and will be restored when those images are in a run again.",
                format_name_list(orphaned_names),
                self._get_path(plan.orphan_prefix),
            )

    def _collect_bindings(
        self, load_previous_identities: Callable[[], ImageIdentities]
    ) -> list[CorrectionBinding]:
        """Return the stored bindings that still have files, and new bindings for unbound files.

        An unbound file is bound to the image of that name in the previous run, or else in the current run.
        """
        stored_bindings = _read_bindings(self.output_directory)
        bindings = [binding for binding in stored_bindings if self._list_directories(binding)]
        bound_names = {binding.name for binding in bindings if binding.is_active}
        unbound_names = list_correction_names(self.output_directory, *CORRECTION_DIRECTORIES) - bound_names
        for name in sorted(unbound_names):
            previous_identities = load_previous_identities()
            if name in previous_identities:
                binding = self._bind_image(name, previous_identities[name], _get_groups(previous_identities))
            elif name in self._identities:
                binding = self._bind_image(name, self._identities[name], self._groups)
            else:
                continue
            if self._list_directories(binding):
                bindings.append(binding)
        return bindings

    def _find_candidates(
        self, bindings: list[CorrectionBinding], load_previous_identities: Callable[[], ImageIdentities]
    ) -> tuple[MatchCandidates, MatchCandidates]:
        """Return the images that certainly match each binding, and those that only resemble an orphan."""
        names_by_key = defaultdict(list)
        for name, identity in self._identities.items():
            names_by_key[identity.image_key].append(name)

        candidates: MatchCandidates = {}
        for binding in bindings:
            names = [name for key in binding.image_keys for name in names_by_key[key]]
            candidates[binding] = [name for name in names if self._is_compatible(binding, name)]
        unmatched_bindings = [binding for binding in bindings if not candidates[binding]]
        if not unmatched_bindings:
            return candidates, {}

        # An image that was also in the previous run is a distinct image, however similar it is.
        previous_keys = {identity.image_key for identity in load_previous_identities().values()}
        old_names = {
            name for name, identity in self._identities.items() if identity.image_key in previous_keys
        }
        uncertain_candidates = self._find_near_duplicates(
            unmatched_bindings, self._identities.keys() - old_names
        )
        reencoded_bindings = []
        for binding, names in uncertain_candidates.items():
            candidates[binding] = [name for name in names if self._has_identical_pixels(binding, name)]
            if not candidates[binding] and names == [binding.name] and self._has_new_encoding(binding):
                reencoded_bindings.append(binding)
        # If any other image is as similar, as with a fixed camera, the similarity identifies nothing.
        ambiguous_bindings = self._find_near_duplicates(reencoded_bindings, old_names)
        for binding in reencoded_bindings:
            if binding not in ambiguous_bindings:
                candidates[binding] = [binding.name]
        return candidates, keyfilter(lambda binding: not candidates[binding], uncertain_candidates)

    def _find_near_duplicates(self, bindings: list[CorrectionBinding], names: set[str]) -> MatchCandidates:
        """Find the images among `names` that equal a reference image, up to compression noise."""
        reference_signatures = {
            binding: near_duplicates.compute_signature(self._read_reference_image(binding))
            for binding in bindings
            if names and self._has_reference_image(binding)
        }
        if not reference_signatures:
            return {}

        candidates: MatchCandidates = {}
        for name in sorted(names):
            thumbnail = self._identities[name].load_thumbnail(near_duplicates.COMPARISON_MAX_SIZE)
            if thumbnail is None:
                continue
            signature = near_duplicates.compute_signature(thumbnail)
            for binding, reference_signature in reference_signatures.items():
                if (
                    near_duplicates.is_duplicate_candidate(reference_signature, signature)
                    and self._is_compatible(binding, name)
                    and near_duplicates.is_near_duplicate(self._read_reference_image(binding), thumbnail)
                ):
                    candidates.setdefault(binding, []).append(name)
        return candidates

    def _has_identical_pixels(self, binding: CorrectionBinding, name: str) -> bool:
        """Return whether image `name` equals the binding's reference image, at the size of that."""
        reference_image = self._read_reference_image(binding)
        thumbnail = self._identities[name].load_thumbnail(max(reference_image.shape[:2]))
        return thumbnail is not None and np.array_equal(reference_image, thumbnail)

    def _has_new_encoding(self, binding: CorrectionBinding) -> bool:
        """Return whether the image at the binding's name has another size or compression than before.

        Otherwise no conversion explains a difference between their pixels, however small it is.
        """
        encoding = self._identities[binding.name].get_encoding()
        return bool(encoding and binding.encoding) and encoding != binding.encoding

    def _find_displaced_files(
        self, bindings: list[CorrectionBinding], target_names: Mapping[CorrectionBinding, str]
    ) -> tuple[dict[CorrectionBinding, list[str]], list[str]]:
        """Return the `displaced_files` and `replaced_names` arguments of `plan_reconciliation`."""
        displaced_files = {}
        replaced_names = []
        for binding in bindings:
            if not binding.is_active or target_names.get(binding) == binding.name:
                continue
            directories = self._list_directories(binding)
            displaced_files[binding] = [
                directory for directory in directories if not self._is_for_replacement(binding, directory)
            ]
            if displaced_files[binding] != directories:
                replaced_names.append(binding.name)
        return displaced_files, replaced_names

    def _is_for_replacement(self, binding: CorrectionBinding, directory: str) -> bool:
        """Return whether the user replaced the image, and wrote the file in `directory` afterward."""
        identity = self._identities.get(binding.name)
        if identity is None or identity.source_path != binding.source_path:
            return False
        relative_path = binding.get_file_path(directory)
        path = self._get_path(relative_path)
        if identity.get_arrival_time() >= path.stat().st_mtime:
            return False
        mask_digest = compute_file_digest(self.output_directory.get_mask_path(binding.name))
        if compute_file_digest(path) in {*binding.file_digests, mask_digest}:
            return False
        return not self.output_directory.is_unmodified(relative_path)

    def _restore_files(self, binding: CorrectionBinding, name: str) -> None:
        """Move orphaned files to image `name`. If it has a newer correction, back them up instead."""
        for directory in self._list_directories(binding):
            source = binding.get_file_path(directory)
            destination = get_relative_correction_path(directory, name)
            if self._get_path(destination).exists():
                self.output_directory.move_to_backup(source, f"is replaced by {self._get_path(destination)}")
            else:
                self.output_directory.move_file(source, destination)

    def _bind_image(self, name: str, identity: ImageIdentity, groups: set[str]) -> CorrectionBinding:
        """Create a binding for an image, and save its reference image."""
        binding = replace(_create_binding(name, identity, groups), encoding=identity.get_encoding())
        self._ensure_reference_image(binding, identity)
        return binding

    def _ensure_reference_image(self, binding: CorrectionBinding, identity: ImageIdentity) -> None:
        """Save a missing reference image. It is never replaced, so that small changes cannot accumulate."""
        if self._has_reference_image(binding):
            return
        thumbnail = identity.load_thumbnail(near_duplicates.COMPARISON_MAX_SIZE)
        if thumbnail is not None:
            self.output_directory.write_file(binding.reference_image_path, encode_image(thumbnail))

    def _has_reference_image(self, binding: CorrectionBinding) -> bool:
        """Return whether the binding's reference image exists."""
        return self._get_path(binding.reference_image_path).is_file()

    def _read_reference_image(self, binding: CorrectionBinding) -> np.ndarray:
        """Return the binding's reference image as an RGB array of shape (H, W, 3)."""
        file = File.from_path(self._get_path(binding.reference_image_path))
        return decode_image(file.read_bytes(), file.display_path).pixels

    def _update_active_binding(self, binding: CorrectionBinding) -> CorrectionBinding:
        """Return a copy of `binding` with the current digests of its files, and with its image's encoding."""
        relative_paths = map(binding.get_file_path, self._list_directories(binding))
        digests = tuple(compute_file_digest(self._get_path(path)) for path in relative_paths)
        encoding = binding.encoding or self._identities[binding.name].get_encoding()
        return replace(binding, file_digests=digests, encoding=encoding)

    def _is_compatible(self, binding: CorrectionBinding, name: str) -> bool:
        """Return whether the group of image `name` permits `binding` to apply to it."""
        return binding.is_compatible(name, self._identities[name], self._groups)

    def _list_directories(self, binding: CorrectionBinding) -> list[str]:
        """Return the `CORRECTION_DIRECTORIES` in which `binding` has a file."""
        directories = []
        for directory in CORRECTION_DIRECTORIES:
            path = self._get_path(binding.get_file_path(directory))
            if path.is_file() and str(path.resolve()) not in self._input_image_paths:
                directories.append(directory)
        return directories

    @cached_property
    def _input_image_paths(self) -> set[str]:
        """The real paths of the run's images, which a user may keep in a directory named `accepted`."""
        return {os.path.realpath(identity.source_path) for identity in self._identities.values()}

    def _find_unused_orphan_prefix(self) -> str:
        """Return the first numbered subdirectory of `ORPHAN_DIRECTORY` that does not exist."""
        prefixes = (f"{ORPHAN_DIRECTORY}/{number}/" for number in itertools.count(1))
        return next(prefix for prefix in prefixes if not self._get_path(prefix).exists())

    def _write_bindings(self, bindings: Iterable[CorrectionBinding]) -> None:
        """Replace the bindings file atomically."""
        entries = [get_stored_fields(binding) for binding in bindings]
        self.output_directory.write_file(BINDINGS_FILE, json.dumps(entries).encode())

    def _get_path(self, relative_path: str) -> Path:
        """Return `relative_path` joined to the output directory."""
        return self.output_directory.path / relative_path


def list_bound_names(output_directory: OutputDirectory) -> set[str]:
    """Return the image names that have an active binding in `output_directory`."""
    return {binding.name for binding in _read_bindings(output_directory) if binding.is_active}


def list_correction_names(output_directory: OutputDirectory, *directories: str) -> set[str]:
    """Return the image names of all PNG files, bound or not, under the subdirectories `directories`."""
    roots = (output_directory.path / directory for directory in directories)
    return {
        path.relative_to(root).as_posix().removesuffix(".png")
        for root in roots
        for path in root.rglob("*.png")
    }


def _get_groups(identities: ImageIdentities) -> set[str]:
    """Return the group names of a run."""
    return {identity.group for identity in identities.values()}


def _create_binding(
    name: str, identity: ImageIdentity, groups: set[str], previous: CorrectionBinding | None = None
) -> CorrectionBinding:
    """Create an active binding that inherits the keys, groups and digests of `previous`, if there is one."""
    previous_keys = previous.image_keys if previous else ()
    previous_groups = previous.other_groups if previous else ()
    return CorrectionBinding(
        name=name,
        image_keys=tuple(dict.fromkeys([*previous_keys, identity.image_key])),
        group=identity.group,
        source_path=identity.source_path,
        other_groups=tuple(sorted(groups.union(previous_groups) - {identity.group})),
        file_digests=previous.file_digests if previous else (),
        encoding=previous.encoding if previous and previous_keys[-1] == identity.image_key else "",
    )


def _read_bindings(output_directory: OutputDirectory) -> list[CorrectionBinding]:
    """Read the bindings file. A missing file has no bindings."""
    file = File.from_path(output_directory.path / BINDINGS_FILE)
    try:
        entries = json.loads(file.read_bytes()) if file.exists() else []
        return [from_json_fields(CorrectionBinding, entry) for entry in entries]
    except ValueError, TypeError, AttributeError:
        raise CosegmentError(
            f"{file.display_path} is corrupt. "
            "Delete it to bind the corrections to the images of the last run."
        ) from None
