"""Why a fact is wrong."""
