"""What this machine can do: the benchmark and the doctor."""
