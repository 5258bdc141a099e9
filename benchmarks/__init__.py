"""Step time, first-call time and saved bytes, beside the other ways to run the same programs."""
