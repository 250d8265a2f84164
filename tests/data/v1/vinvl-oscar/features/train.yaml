caption: ../captions.json
feature: train.feature.tsv
label: train.label.tsv
