"""Many runs, which differ in some settings."""
