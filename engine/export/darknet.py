"""Export to Darknet's `.weights`, `.cfg` and `.names` files."""

from pathlib import Path

from ...cfg.class_names import write_names
from ...cfg.overrides import to_darknet_config
from ...models.io.checkpoint import METADATA_SUFFIX, read_model, write_darknet_model
from ...utils.errors import InputError, raise_if_errors
from ...utils.files import StrPath, iter_numbered_paths, write_text

SUFFIXES = (".weights", ".cfg", ".names", METADATA_SUFFIX)


def export_darknet(
    weights: StrPath, out: StrPath | None = None, *, cfg: StrPath | None = None, names: StrPath | None = None
) -> tuple[Path, Path, Path]:
    """Export `weights` to `out`, a `.weights` file, and to a `.cfg` and a `.names` next to it. Returns the paths.

    No file is replaced; `out` defaults to an unused name in `runs/export`. `cfg` and `names` are those of `load`.
    """
    if out is None:
        paths = iter_numbered_paths(Path("runs", "export", f"{Path(weights).stem}.weights"))
        out = next(path for path in paths if not list_existing_outputs(path))
    path = Path(out)
    if path.suffix != ".weights":
        raise InputError(f"{out}: the name of a Darknet export must end in .weights.")
    raise_if_errors(
        [
            f"{file}: exists, and an export never replaces files. Pass another --out."
            for file in list_existing_outputs(path)
        ]
    )
    model = read_model(weights, cfg, names)
    if not (net := model.network.config.net).has_running_statistics:
        raise InputError(
            f"{weights}: was trained with the method {net.norm}, which Darknet's format cannot hold. "
            "Train with --norm cmbn to export."
        )
    write_darknet_model(model, path)
    write_text(path.with_suffix(".cfg"), to_darknet_config(model.network.config).text())
    write_names(path.with_suffix(".names"), model.names)
    return path, path.with_suffix(".cfg"), path.with_suffix(".names")


def list_existing_outputs(path: Path) -> list[Path]:
    """Return the existing files that an export to `path` would replace."""
    return [file for suffix in SUFFIXES if (file := path.with_suffix(suffix)).exists()]
