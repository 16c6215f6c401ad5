"""Templates lay a chat out as text and say which parts are trained: `pieces` for ours, `turns` for any in Jinja."""
