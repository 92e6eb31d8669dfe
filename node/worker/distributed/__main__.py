"""`python -m node.worker.distributed CONFIG`: a helper process."""

import sys

import msgspec
import torch

from node.worker.distributed.helper import run_helper
from node.worker.torchrun import HelperConfig
from protocol.errors import UserError

try:
    run_helper(msgspec.json.decode(sys.argv[1], type=HelperConfig))
except UserError as error:
    sys.exit(str(error))
except torch.distributed.DistNetworkError:
    sys.exit("The first machine's torchrun cannot be reached, so there is nobody to help.")
except KeyboardInterrupt:
    sys.exit(130)
