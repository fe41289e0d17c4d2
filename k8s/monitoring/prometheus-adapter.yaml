# Values for the prometheus-adapter chart. The rule serves the metric on which the replicas' HPA scales.
rules:
  custom:
    - seriesQuery: octavo_requests_in_flight{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      # The average steadies the signal. max keeps a pod that two jobs scrape from counting twice.
      metricsQuery: max by (<<.GroupBy>>) (avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m]))
