"""Many runs: sweeps, comparisons, reproductions, benchmarks and the self-test."""
