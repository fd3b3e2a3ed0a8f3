"""What the engine knows about operators: schemas, equivalent spellings, traits and effects."""
