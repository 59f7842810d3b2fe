from pathlib import Path

from shardtrain.config.schema.reference import json_schema, json_schema_text, reference_page

DOCS = Path(__file__).parents[2] / "docs"


def test_the_published_schema_is_current():
    published = (DOCS / "recipe.schema.json").read_text(encoding="utf-8")
    assert published == json_schema_text(), "run: shardtrain schema > docs/recipe.schema.json"


def test_the_reference_page_is_current():
    published = (DOCS / "reference.md").read_text(encoding="utf-8")
    assert published == reference_page(), "run: shardtrain schema --markdown > docs/reference.md"


def test_an_editor_accepts_what_the_loader_does():
    schema = json_schema()
    assert "extends" in schema["properties"] and "required" not in schema
    assert {"const": "auto"} in schema["$defs"]["BatchConfig"]["properties"]["grad_accum_steps"]["anyOf"]
    assert "learning_rate" in schema["$defs"]["DeMoConfig"]["properties"]
