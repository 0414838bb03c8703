_target_: bbvi.models.LDA
topics: 10
doc_topic_prior: null # 1 / topics
topic_word_prior: null # 1 / topics
stop_words: null # english (default), none or a list
min_documents: null
max_share: null
max_words: null
example:
  path: python_reference.txt.gz
