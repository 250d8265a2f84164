"""Speed and memory, beside the peers. `make bench` runs these and rewrites the tables in the docs."""
