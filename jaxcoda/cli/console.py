"""What reaches the terminal: results on standard output, and warnings or one error on standard error."""

import contextlib
import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TextIO

import typer

from jaxcoda.errors import ConvergenceError, DataError, collect_notices

BAD_INPUT, NOT_CONVERGED = 2, 1
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
_IN_OPTIONS = {
    r"zeros=ZeroReplacement\(value=\.\.\.\)|zeros=(?=\))": "--zero-value",
    r"zeros=\{'(.*?)': ZeroReplacement\((value=)?\.\.\.\)(, \.\.\.)?\}": r"--zero-value \1=X",
    r"the method 'simple'": "--zero-method simple",
    r"\bpool_rare\b": "--pool-rare",
    r",? or zeros=BelowLimit\(limits\)": "",
    r"a ZeroReplacement(?=[.,])": "--below-limit 0.65",
    r"with zeros=BelowLimit\(\)": "if the fit has no --zero-value",
    r"method=LogRatio\(total=True\)": "--method logratio --total",
    r"penalty=(Lasso|Ridge)\(([\d.]+)\)": lambda match: f"--penalty {match[1].lower()} --strength {match[2]}",
    r"debias=False": "--no-debias",
    r"\b(method|vcov|available)='(\w+)'": r"--\1 \2",
    r"parts=\{'name': \[(.*?)\]\}": lambda match: "--parts name=" + ",".join(re.findall("'(.*?)'", match[1])),
    r"Nests\(between=\.\.\.\)": "--between",
    r"`nests`": "--nest",
    r"`between`": "--between",
    r"`prevalence`": "--pool-rare",
    r"`zeros`": "--zero-value",
    r"NeweyWest\(lags\)": "newey-west",
    r"`(l1_ratio|max_steps|n|n_covariates|n_parts|strength)`": lambda match: "--" + match[1].replace("_", "-"),
    r"To try several, use fit_path": "Leave it out to have it chosen",
    r"`(available|cluster|folds|frequencies|method|methods|parts|repeats|replicates|strata|vcov|weights)`": r"--\1",
    r'Long\(\.\.\., absent="(\w+)"\)|absent="(\w+)"': lambda match: f"--absent {match[1] or match[2]}",
    r"add it to by_part=\['(.*?)'\]": r"add --by-part \1",
    r"by_part\['(.*?)'\]": r"--by-part \1",
    r"Long\(row=\[\.\.\.\]\)": "--row",
    r"`by_part`": "--by-part",
    r"Long\(\.\.\., unlabeled=True\)|unlabeled=True": "--unlabeled",
    r"outside=True": "--outside",
    r"Save it with data=True": "Save it again, and leave out --without-rows",
    r"; see `fit\.dropped`": "",
    r"\bset them to NaN": "empty them",
}
"""The library's remedies, as they are typed on the command line."""


def show(text: str, error: bool = False) -> None:
    """Print text, so that no label in it can act on the terminal or fail to be encoded."""
    stream = sys.stderr if error else sys.stdout
    if stream is None or stream.closed:
        return
    encoding = stream.encoding or "utf-8"
    text = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)
    except OSError as failure:
        if not (isinstance(failure, BrokenPipeError) or error):
            raise OSError(f"Cannot write to standard output: {failure.strerror}") from None
        _abandon(stream)  # nobody is reading, so the command's own status stands


def stop(failure: OSError) -> NoReturn:
    """End the program on an error of the system, such as a full disk."""
    _abandon(sys.stdout)
    show(f"Error: {failure}.", error=True)
    sys.exit(BAD_INPUT)


def show_table(table: Any) -> None:
    show(table.to_string(index=False, float_format="{:.4g}".format))


def show_json(value: Any) -> None:
    show(json.dumps(_plain(value), indent=2, allow_nan=False, default=str))


@contextlib.contextmanager
def messages() -> Iterator[Callable[[], list[str]]]:
    """Run a command. Its warnings follow it, a line each; an error takes their place and sets the exit status.

    It gives a function that lists the warnings so far.
    """
    with collect_notices() as notices:

        def so_far() -> list[str]:
            return list(dict.fromkeys(map(reworded, notices)))

        try:
            yield so_far
        except (DataError, ConvergenceError) as error:
            show(f"Error: {reworded(error)}", error=True)
            raise typer.Exit(BAD_INPUT if isinstance(error, DataError) else NOT_CONVERGED) from None
        for line in so_far():
            show(f"Warning: {line}", error=True)


def _abandon(stream: TextIO | None) -> None:
    """Close a stream that may have failed, or Python tries its text again on exit."""
    if stream is not None:
        with contextlib.suppress(OSError):
            stream.close()


def reworded(message: Any) -> str:
    """A message of the library on one line, with its remedies as options."""
    text = " ".join(str(message).splitlines())
    for pattern, typed in _IN_OPTIONS.items():
        text = re.sub(pattern, typed, text)  # type: ignore[call-overload]
    return text


def _plain(value: Any) -> Any:
    """A value in JSON's types: a table becomes its rows, and what is not finite becomes null."""
    if hasattr(value, "columns"):
        return _plain(value.to_dict("records"))
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
