"""`vitfast`, as a process that is killed while it saves."""

import os
import signal
import sys

from safetensors.torch import save_file

from vitfast.cli import main
from vitfast.training import _checkpoint


def save_half_and_die(tensors, path, header):
    save_file(tensors, path, header)
    if tensors["/optimizer/state/0/step"] > 3:
        os.truncate(path, 1000)
        os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    _checkpoint.save_file = save_half_and_die
    sys.exit(main(sys.argv[1:]))
