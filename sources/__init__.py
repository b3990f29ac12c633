"""Other systems' formats, read into phasetune's vocabulary."""
