from aks_node_agent.cli import main

main()
