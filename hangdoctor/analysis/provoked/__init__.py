"""`--provoke`: chooses accidents from what a clean rehearsal showed, and judges the repeats that have them."""
