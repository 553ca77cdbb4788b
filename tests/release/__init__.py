"""What is shipped: the archive, the wheel, the workflow and the source's layers."""
