"""The computations behind the pages. They yield plain data and know nothing of Streamlit."""
