"""A `Diagnosis` becomes text here. Text from the job stays text in every form."""
