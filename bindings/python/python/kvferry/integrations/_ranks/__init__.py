"""The protocol by which a request's KV goes to another process, whatever the transport.

docs/distributed.md describes it. `calls` has the two calls, `link` pairs them and passes their
chunks, and `chunks` packs and unpacks those.
"""
