import sys

from tests.support import mock_gpu

sys.exit(mock_gpu.obstacle() or mock_gpu.run(*sys.argv[1:]).returncode)
