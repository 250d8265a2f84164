"""The families that only `vitfast.fuse` and `vitfast.freeze` reach. docs/add-a-family.md tells how to add one."""
