sluice_test(chat chat)
