"""The dashboard's shared parts. With pages/, the only code that imports Streamlit."""

STARTUP_VARIABLE = "DAWA_APP"
"""How `dawa app` tells the server which defenses and data sets to offer."""
