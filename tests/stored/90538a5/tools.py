def ask(record):
    return record | {"question": f"{record['n']} +  {record['n']}?", "answer": f"is  {2 * record['n']}"}
