format: vitfast-oscar-corpus
version: 1
corpus_file: corpus.rows.tsv
features:
- features/train.feature.tsv
labels:
- features/train.label.tsv
