from relrecall.comparing.compare import compare as compare_knowledge  # noqa: F401
from relrecall.comparing.knowledge import KnowledgeComparison  # noqa: F401
