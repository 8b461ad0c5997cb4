"""The stages of the datapath: load, fold, merge and store. Every body is composed of them."""
