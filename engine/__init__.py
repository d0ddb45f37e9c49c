"""Bundles, back ends, the engine builder and the one sampling loop."""
