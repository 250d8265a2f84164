"""`python -m vitfast`, which is how `torchrun -m` and `accelerate launch -m` start the commands."""

from vitfast.cli import main

raise SystemExit(main())
