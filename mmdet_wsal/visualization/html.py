"""The Jinja configuration shared by all generated HTML pages."""

import jinja2


def create_template_environment(*packages: str) -> jinja2.Environment:
    """Load templates from each package's `templates` directory, with autoescaping and errors on undefined names."""
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package) for package in packages]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["thousands"] = "{:,}".format
    return environment
