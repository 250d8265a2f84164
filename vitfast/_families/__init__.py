"""The families that only `fuse` and `freeze` reach. docs/add-a-family.md tells how to add one."""
