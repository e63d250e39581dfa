"""What a check looks at, and the parts from which it builds and words a finding."""
