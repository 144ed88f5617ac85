"""V1's `Buffer` in `legacy`, and V2's `ElasticBuffer` in `elastic`."""
