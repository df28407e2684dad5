"""Whether an address is a repository, a model, or neither. It blocks."""

import difflib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice

from ... import formats
from ...catalog.names import find_at, find_in_repository, is_a_model, list_names, split
from ...catalog.selection import Selection
from ...catalog.versions import is_dotted
from ...contract.errors import BadRequest, ModelNotFound, ModelShelfError, UpstreamDenied
from ...contract.locations import Location, how_to_name
from ...contract.names import version_number
from ...sources import open_source
from ...sources.base import File, Folder, Source
from .model import Examiner, Vet
from .report import Report, finding

MAX_MODELS = 1000

_SAMPLE = 1000
_AT_ONCE = 16
_LEVELS_UP = 8


def diagnose(
    location: Location, name_depth: int, ready_file: str | None, selection: Selection, vet: Vet
) -> Report:
    source = open_source(location)
    report: Report = {
        "address": str(location),
        "read_as": None,
        "endpoint": None,
        "identity": None,
        "proxy": None,
        "holds": None,
        "models": [],
        "unexamined": 0,
        "findings": [],
    }
    examiner = Examiner(ready_file, selection, name_depth, vet)
    try:
        if is_one_model(source):
            _examine_one(source, examiner, report)
        elif selection:
            raise BadRequest(f"{source} is a repository, and patterns are for one model in it")
        else:
            _examine_repository(source, examiner, report, name_depth)
    except ModelShelfError as error:
        hint = _nearest(source) if isinstance(error, ModelNotFound) else ""
        report["findings"].append(finding(type(error)(f"{error}{hint}")))
    with suppress(ModelShelfError):  # The findings have it already.
        facts = source.facts()  # Afterwards, as the requests may have shown a region or a commit.
        report["read_as"], report["endpoint"] = facts.kind, facts.endpoint
        report["identity"] = facts.identity
        report["proxy"] = facts.proxy and facts.proxy.rpartition("@")[2]
        report["findings"] += [finding(facts.warning)] if facts.warning else []
    return report


def _sample(source: Source) -> list[File | Folder]:
    return list(islice(source.entries(), _SAMPLE))


def is_one_model(source: Source) -> bool:
    try:
        sample = _sample(source)
    except UpstreamDenied:  # It may be one file, which needs no listing.
        return True
    files, folders = split(sample)
    if not sample or is_a_model(sample):
        return True
    if not folders:  # It may be several models of one file each, which only names can tell.
        stems = set(filter(None, map(formats.model_stem, files)))
        has_helpers = len(stems) == 1 and len(files) > 1
        return has_helpers or stems <= {"model"} or "config.json" in files
    numbered = list(filter(_is_numbered, folders))
    if 2 * len(numbered) < len(folders) and "LATEST" not in files:
        return False
    # A team may name its models by number, and then those have numbered folders in turn.
    inner_files, inner_folders = split(_sample(source.child(numbered[0]))) if numbered else ([], [])
    return not any(map(_is_numbered, inner_folders)) or formats.detect(inner_files) is not None


def _is_numbered(folder: str) -> bool:
    return version_number(folder) is not None or is_dotted(folder)


def _examine_one(source: Source, examiner: Examiner, report: Report) -> None:
    name = last_part(source)
    model, findings = examiner.examine(name, layout := find_at(source))
    report["holds"], report["models"], report["findings"] = "one model", [model], findings
    folder = source.parent() if source.has_versions and layout.is_one_file else source
    above, name = folder.parent(), last_part(folder)
    is_version = version_number(name) is not None and not layout.has_version_folders
    if is_version and above.key != folder.key:
        report["findings"].append(
            finding(
                f"the address is too low, as {name!r} is a version's folder: no later version "
                f"would ever be served. The model is {above}, so {how_to_name(above)}"
            )
        )


def _examine_repository(source: Source, examiner: Examiner, report: Report, depth: int) -> None:
    names, _ = list_names(source, depth)
    report["holds"], report["unexamined"] = "a repository", max(len(names) - MAX_MODELS, 0)

    def examine(name: str) -> None:
        try:
            model, findings = examiner.examine(name, find_in_repository(source, name))
        except ModelNotFound:  # an empty folder
            return
        except ModelShelfError as error:
            model, findings = {"name": name, "latest": None, "versions": []}, [finding(error, name)]
        report["models"].append(model)
        report["findings"].extend(findings)

    threads = ThreadPoolExecutor(_AT_ONCE)
    try:
        list(threads.map(examine, sorted(names)[:MAX_MODELS]))
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    report["models"].sort(key=lambda model: model["name"])
    report["findings"].sort(key=lambda found: found["model"] or "")
    if not report["models"]:
        raise ModelNotFound(
            f"{source} has no model {depth} folder(s) down: check the address and --name-depth"
        )


def _nearest(source: Source) -> str:
    """What there is instead, in the closest folder above that has anything."""
    with suppress(ModelShelfError):
        for _ in range(_LEVELS_UP):
            if (above := source.parent()).key == source.key:
                break
            if names := sorted(name for kind in split(_sample(above)) for name in kind):
                if (last := last_part(source)) in names:
                    break
                by_case = {name.lower(): name for name in names}
                if close := difflib.get_close_matches(last.lower(), by_case, n=1):
                    return f". Did you mean {above.child(by_case[close[0]])}?"
                return f". {above} has {', '.join(map(repr, names[:5]))}{', …' * (len(names) > 5)}"
            source = above
    return ""


def last_part(source: Source) -> str:
    return str(source).partition("?")[0].rstrip("/").rpartition("/")[2]
