"""Other processes: for scripts, and for other projects' suites, where a crash is a result like any other."""

import faulthandler
import json
import os
from pathlib import Path

ROOT = Path(__file__).parents[1]
# One child runs this many cases, as forking and warming TVM up cost more than most of them.
BATCH = 200


def isolated(outcome, names):
    """Yield each name with `outcome(name)`."""
    while names:
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                with os.fdopen(writer, "w") as pipe:
                    for name in names[:BATCH]:
                        faulthandler.dump_traceback_later(900, exit=True)
                        print(json.dumps(outcome(name)), file=pipe, flush=True)
                os._exit(0)
            finally:
                os._exit(1)
        os.close(writer)
        with os.fdopen(reader) as pipe:
            for line in pipe:
                yield names[0], json.loads(line)
                names = names[1:]
        if (status := os.waitpid(child, 0)[1]) and names:
            yield names[0], ["crashed", f"the process ended with status {status}"]
            names = names[1:]


def environment_for(script):
    """For a new process that runs this text: it finds this checkout, and PyTorch only if it names it."""
    folders = [ROOT] if "torch" in script else [ROOT, ROOT / "tests" / "without_torch"]
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))}
