from node.worker.serve import serve

serve()
