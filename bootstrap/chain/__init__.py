"""The embedded chain: py-evm and SQLite behind JSON-RPC. Run it as `python -m bootstrap.chain`."""
