taints: [huawei.com/Ascend910, huawei.com/Ascend310, huawei.com/Ascend310P, huawei.com/npu]
