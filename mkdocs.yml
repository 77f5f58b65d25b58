# `make docs` builds the manual into build/site. `mkdocs serve` shows it, with search.
site_name: protoprop-search
site_description: Hyperparameter search for compositional zero-shot learning
site_dir: build/site
use_directory_urls: false  # so that the site opens from a disk
exclude_docs: /hooks/

theme:
  name: material
  font: false  # it would come from Google
  features: [navigation.sections, navigation.footer, content.code.copy]
extra_css: [extra.css]

hooks:
  - docs/hooks/repository_links.py
  - docs/hooks/reference.py

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_options:
              returns_multiple_items: false
              returns_named_value: false
              warn_missing_types: false
              warn_unknown_params: false
            extensions: [docs/hooks/docstrings.py]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

# Pages under project/ are files from outside docs/, which repository_links.py adds.
not_in_nav: /project/
nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - data.md
      - spaces.md
      - searching.md
      - test-and-report.md
      - mlflow.md
      - clusters.md
      - models.md
      - python.md
      - comparing.md
      - reproducing.md
      - backbones.md
      - groups.md
      - language.md
      - methods.md
      - troubleshooting.md
  - Explanations:
      - search-method.md
      - delivered.md
      - splits.md
      - evaluation.md
      - baselines.md
  - Reference:
      - commands.md
      - settings.md
      - keys.md
      - api.md
      - run-folder.md
      - glossary.md
  - Measurements:
      - performance.md
      - project/reports/README.md
  - Project:
      - development.md
      - project/CONTRIBUTING.md
      - project/CHANGELOG.md
