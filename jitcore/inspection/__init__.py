"""Looking inside a jitted function: what `explain` and `report` say."""
