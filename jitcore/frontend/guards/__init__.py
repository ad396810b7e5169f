"""Makes a long prologue cheap, by skipping the guards on dicts that have not changed since they last passed."""
